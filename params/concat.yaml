family: concat
suites:
  quick:
    - {shapes: [2x8x3x4, 2x5x3x4, 2x0x3x4]}
    - {shapes: [5x7, 5x2, 5x1], axis: -1}
    - {shapes: [2x6x5x3, 3x6x5x3], axis: 0, layouts: nhwc}
    - {shapes: [4x25x5x5, 4x45x5x5], layouts: [nChw16c, nhwc], grid: {out_layout: [nChw8c, nchw]}}
    - {shapes: [4x16x9x9, 4x3x9x9], layouts: nChw16c}
    - {shapes: [16x64x28x28, 16x32x28x28*3]}
    # The other axes and layouts, and views. On CUDA, split_with_sizes_copy is wrong for a `y` that is permuted but
    # has no gaps (transposed, or nhwc split along its channels), so those cases are in `edge`.
    - {shapes: [2x3x4x5, 2x3x1x5], axis: 2}
    - {shapes: [2x11x3x4, 2x11x2x4], axis: 2, layouts: [nChw8c, nchw], out_layout: nhwc}
    - {shapes: [2x3x4x5, 2x3x4x2], axis: 3, view: strided}
    - {shapes: [2x3x4, 5x3x4], axis: 0, view: transposed, viewed: sources}
    - {shapes: [3x4x16, 3x2x16], axis: -2, view: offset}
    - {shapes: [2x3x4x5, 2x6x4x5], layouts: nhwc, view: padded}

  # The cases of ideep's and oneDNN's tests: empty tensors, unpadded layouts, then padded blocks.
  full:
    - grid: {shapes: [[2x8x0x1, 2x16x0x1], [2x0x1x1*2], [0x8x1x1, 0x16x1x1]]}
    - {shapes: [2x8x3x4*2], grid: {axis: [1, 0]}}
    - {shapes: [2x8x3x4*2], layouts: nhwc}
    - shapes: [2x16x1x1*2]
      grid:
        axis: [1, 0]
        formats:
          - {layouts: nChw8c}
          - {layouts: nchw, out_layout: nChw8c}
          - {layouts: nChw8c, out_layout: nchw}
    - {shapes: [2x16x1x1*2], layouts: nhwc}
    - {shapes: [2x8x1x1*2], layouts: nChw8c}
    - {shapes: [2x8x1x1, 2x16x1x1], layouts: [nChw8c, nChw16c]}
    - {shapes: [1x12x28x28*2], layouts: nChw16c}
    - {shapes: [4x25x5x5, 4x45x5x5], out_layout: nChw16c, grid: {layouts: [nChw16c, [nchw, nChw16c]]}}
    - shapes: [4x25x5x5, 4x45x5x5]
      out_layout: nchw
      grid: {layouts: [nChw16c, nChw8c, [nChw16c, nChw8c], [nChw8c, nChw16c], [nchw, nChw16c]]}
    - {shapes: [4x4x5x5, 4x6x5x5], layouts: nChw16c, grid: {out_layout: [nChw16c, nchw]}}
    - {shapes: [4x16x5x5, 4x3x5x5], layouts: nChw16c, grid: {out_layout: [nChw16c, nChw8c]}}
    - {shapes: [4x8x5x5, 4x3x5x5], layouts: nChw8c}
    - {shapes: [4x8x5x5, 4x3x5x5], layouts: [nChw8c, nChw16c], out_layout: nChw16c}
    - {shapes: [4x25x5x5*2], axis: 2, out_layout: nchw, grid: {layouts: [nChw16c, nChw8c, [nChw8c, nChw16c]]}}

  models:
    - {name: googlenet, shapes: [256x64x28x28, 256x128x28x28, 256x32x28x28*2], grid: {layouts: [nchw, nhwc]}}
    - {name: inception4, shapes: [64x64x73x73, 64x96x73x73]}
    - {name: inception4, shapes: [128x384x17x17, 128x256x17x17*2, 128x128x17x17]}
    - {name: densenet121, shapes: [64x224x56x56, 64x32x56x56]}
    - {name: densenet121, shapes: [256x256x14x14, 256x32x14x14*24]}
    - {name: unet, shapes: [8x64x256x256*2], layouts: [nchw, nhwc]}
    - {name: kv_cache, shapes: [8x32x2047x128, 8x32x1x128], axis: 2}
    - {name: rotary, shapes: [8x2048x32x64*2], axis: -1}
    - {name: vit_class_token, shapes: [256x1x768, 256x196x768]}
    - {name: point_cloud, shapes: [8000000x3, 8000000x1]}
    - {name: odd_channels, shapes: [256x33x57x57, 256x19x57x57]}

  edge:
    - pairs:
        shapes:
          - [2x3x4x5]
          - [1x1x1x1*3]
          - [3x7x1x9*2]
          - [2x16x4x8*3]
          - [2x17x3x3*2]
        axis: [0, 1, -2, 3]
        layouts: [nchw, nhwc, nChw8c]
        out_layout: [nchw, nhwc, nChw16c]
        view: [dense, offset, strided, transposed, padded]
        viewed: [all, sources, y]
    - pairs:
        sources:
          - {shapes: [[0], [7], [0], [16], [17], [0]], axis: 0}
          - {shapes: [3x0, 3x0], axis: -1}
          - {shapes: [3x15, 3x16, 3x17, 3x1]}
          - {shapes: [2x1x3, 2x0x3, 2x5x3], axis: -2}
          - {shapes: [2x3x4x5x1, 2x3x4x5x7], axis: 4}
          - {shapes: [2x1*200, 2x0, 2x3*200]}
          - {shapes: [65537x1, 65537x2]}
          - {shapes: [2x65537, 1x65537], axis: 0}
          - {shapes: [2x3x4x5, 2x1x4x5, 2x9x4x5], layouts: [nhwc, nchw, nChw8c]}
        view: [dense, offset, strided, transposed]

  huge:
    - {shapes: [32769x32768, 32769x32771]}
