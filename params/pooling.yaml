family: pooling
suites:
  quick:
    - {shape: 2x5x13x17, window: 3, stride: 2, padding: 1, grid: {mode: [max, avg, avg_inclusive]}}
    - {shape: 2x5x14x12, window: 3, stride: 2, ceil_mode: true, layout: nhwc, grid: {mode: [max, avg_inclusive]}}
    - {shape: 1x4x15x15, mode: max, window: [2, 3], stride: 1, padding: 1, dilation: 2, index: image, index_dtype: uint32}
    - {shape: 1x4x64x64, window: 35, stride: 3, grid: {mode: [max, avg]}}
    - {shape: 8x32x56x56, window: 2, grid: {mode: [max, avg]}}
    - {shape: 4x32x28x28, mode: avg_inclusive, window: 3, stride: 1, padding: 1}
    # Every parameter differs between the axes, and ceil_mode adds a window on both. Each mode has these cases, since
    # a runner may support only that mode.
    - {shape: 2x3x8x10, window: [3, 2], stride: [2, 3], padding: [1, 0], ceil_mode: true, grid: {mode: [max, avg, avg_inclusive]}}
    # Views, with a last window that ceil_mode must drop because it would start in the padding.
    - {shape: 2x3x5x7, window: 2, padding: 1, ceil_mode: true, view: strided, grid: {mode: [max, avg, avg_inclusive]}}
    - {shape: 2x3x7x9, mode: max, window: [3, 2], stride: [1, 2], dilation: [2, 3], index_dtype: uint64, view: transposed, viewed: x}
    # On CUDA, PyTorch's gradient of a padded nhwc average is wrong, so those cases are in `edge`.
    - {shape: 2x3x7x9, mode: avg, window: [3, 2], stride: [1, 2], layout: nhwc, view: padded, viewed: dy}
    - {shape: 2x8x7x9, mode: max, window: [2, 3], stride: [2, 1], padding: [0, 1], layout: nhwc, view: offset}

  # The three shape lists of MIOpen's tests, then their index variants.
  full:
    - grid:
        shape: [
          1x19x1024x2048, 10x3x32x32, 5x32x8x8, 2x1024x12x12, 4x3x231x231, 8x3x227x227, 1x384x13x13,
          1x96x27x27, 2x160x7x7, 1x192x256x512, 2x192x28x28, 1x832x64x128, 1x256x56x56, 4x3x224x224,
          2x64x112x112, 2x608x4x4, 1x2048x11x11, 1x16x4096x4096, 1x3x8x8, 2x16x14x14, 1x32x7x7, 4x64x4x4,
          1x3x32x32, 2x64x56x56, 1x128x28x28, 1x3x224x224, 1x64x112x112]
        mode: [max, avg, avg_inclusive]
        window: [2, 3]
        stride: [2, 1]
        padding: [0, 1]
    - shape: 1x4x4x4
      grid:
        kind:
          - {mode: max}
          - {mode: avg}
          - {mode: avg_inclusive}
          - {mode: max, index_dtype: uint32}
          - {mode: max, index_dtype: uint32, index: image}
        window: [2x2, 1x2, 2x1]
        stride: [1x1, 2x1, 1x2, 2x2]
    - stride: 1
      index: image
      index_dtype: uint32
      grid:
        shape: [1x3x255x255, 2x3x227x227, 1x7x127x127, 1x1x410x400]
        mode: [max, avg, avg_inclusive]
        window: [35, 100, 255, 410x400]
    - shape: 1x19x1024x2048
      mode: max
      grid:
        indices:
          - {index_dtype: uint16}
          - {index_dtype: uint32}
          - {index_dtype: uint32, index: image}
          - {index_dtype: uint64}
          - {index_dtype: uint64, index: image}
        geometry:
          - {window: 2, stride: 2, padding: 0}
          - {window: 2, stride: 2, padding: 1}
          - {window: 2, stride: 1, padding: 0}
          - {window: 2, stride: 1, padding: 1}
          - {window: 3, stride: 2, padding: 0}
          - {window: 3, stride: 2, padding: 1}

  models:
    - {name: alexnet, shape: 256x96x55x55, mode: max, window: 3, stride: 2}
    - {name: vgg, shape: 32x64x224x224, mode: max, window: 2}
    - {name: resnet50, shape: 128x64x112x112, mode: max, window: 3, stride: 2, padding: 1, grid: {layout: [nchw, nhwc]}}
    - {name: resnet50, shape: 256x2048x7x7, mode: avg, window: 7}
    - {name: googlenet, shape: 96x480x28x28, mode: max, window: 3, stride: 2, ceil_mode: true}
    - {name: googlenet, shape: 96x256x28x28, mode: max, window: 3, stride: 1, padding: 1}
    - {name: inception3, shape: 96x64x147x147, mode: max, window: 3, stride: 2}
    - {name: inception3, shape: 96x288x35x35, mode: avg_inclusive, window: 3, stride: 1, padding: 1}
    - {name: densenet121, shape: 128x128x56x56, mode: avg, window: 2, grid: {layout: [nchw, nhwc]}}
    - {name: yolov5, shape: 64x512x20x20, mode: max, window: 5, stride: 1, padding: 2}

  edge:
    - grid:
        mode: [max, avg, avg_inclusive]
        layout: [nchw, nhwc]
      pairs:
        geometry:
          - {window: 2}
          - {window: 3, stride: 1, padding: 1}
          - {window: 3, stride: 2, padding: 1}
          - {window: [2, 3], stride: [3, 1], padding: [1, 0]}
          - {window: 1, stride: 2}
          - {window: 5, stride: 4, padding: 2}
        shape: [2x3x7x10, 1x8x6x5, 3x1x5x5, 1x67x9x8]
        ceil_mode: [false, true]
        data: [normal, negative, ties, infinite, nan]
        layout_of_operands:
          - {view: dense}
          - {view: offset}
          - {view: strided, viewed: x}
          - {view: transposed, viewed: dy}
          - {view: padded, backward_twice: true}
    # Dilation: with padding, with windows that contain only padding, and with an extreme value.
    - mode: max
      grid:
        layout: [nchw, nhwc]
        data: [normal, infinite]
        geometry:
          - {shape: 2x3x9x11, window: 3, stride: 2, padding: 1, dilation: [2, 3]}
          - {shape: 2x3x9x8, window: 2, stride: 3, padding: 1, dilation: 2, ceil_mode: true}
          - {shape: 2x3x1x1, window: 2, stride: 1, padding: 1, dilation: 2}
          - {shape: 2x3x4x5, window: 1, dilation: 1000000000}
    - grid:
        mode: [max, avg, avg_inclusive]
        layout: [nchw, nhwc]
        size:
          - {shape: 0x3x4x4, window: 2}
          - {shape: 2x3x7x7, window: 7}
          - {shape: 2x3x1x1, window: 3, padding: 1}
          - {shape: 1x2x260x300, window: 260x300}
          - {shape: 1x2x40x40, window: 17, stride: 1, padding: 8}
          - {shape: 65537x2x3x3, window: 2, stride: 1}
          - {shape: 1x65537x3x3, window: 2, stride: 1}
          - {shape: 1x2x65537x2, window: 2, stride: 1}
          - {shape: 1x2x2x65537, window: 2, stride: 1}
    # Asymmetric windows with padding, some of which contain only padding.
    - {shape: 1x4x4x4, stride: 1, grid: {mode: [max, avg], window: [2x2, 1x2, 2x1], padding: [1x0, 0x1, 1x1]}}

  huge:
    - {shape: 33x16x2048x2048, window: 2, grid: {mode: [max, avg], layout: [nchw, nhwc]}}
