family: adam
suites:
  # A large lr, and hyperparameters that are short binary fractions: every term of the update is visible in every dtype.
  quick:
    - &base {shapes: [4099], lr: 0.125, betas: [0.75, 0.875], eps: 0.03125, steps: 4, device_step: true}
    - {<<: *base, weight_decay: 0.5, amsgrad: true, device_step: false}
    - {<<: *base, weight_decay: 0.5, decoupled: true, maximize: true, skipped_steps: [2]}
    - {<<: *base, shapes: [3x5x7, 0x4, 1, 64x33], start_step: 3, amsgrad: true, decoupled: true, weight_decay: 0.5}
    - {<<: *base, shapes: [256x512], steps: 2, start_step: 100}
    # Other hyperparameters and scales, the remaining option pairs, and views. On a CPU, PyTorch's fused step is wrong
    # for state with gaps or with differing layouts, so those views are in `edge`.
    - {shapes: [5x7, 4x16], lr: 0.25, betas: [0.5, 0.75], eps: 0.0625, steps: 2, start_step: 1, amsgrad: true,
       weight_decay: 0.25, maximize: true, skipped_steps: [1], grad_scale: 64}
    - {<<: *base, shapes: [5x7, 4x16], steps: 2, start_step: 1, amsgrad: true, view: transposed, grad_scale: null}
    - {<<: *base, shapes: [5x7, 4x16], steps: 2, view: strided, viewed: grads}
    - {<<: *base, shapes: [4x16], steps: 2, start_step: 1, amsgrad: true, view: offset}

  # The cases of MIOpen's tests.
  full:
    - eps: 1e-6
      grid:
        tensor:
          - {shapes: [1]}
          - {shapes: [2]}
          - {shapes: [32317]}
          - {shapes: [50000]}
          - {shapes: [29x1024]}
          - {shapes: [80x1536]}
          - {shapes: [128x1024]}
          - {shapes: [3706x32]}
          - {shapes: [32x1x41x11]}
          - {shapes: [1024], weight_decay: 1e-8}
          - {shapes: [255], weight_decay: 5e-4}
          - {shapes: [128x192x1x1], weight_decay: 5e-4}
          - {shapes: [192x192x3x3], weight_decay: 5e-4}
          - {shapes: [255x640x1x1], weight_decay: 5e-4}
          - {shapes: [32x64x3x3], weight_decay: 5e-3}
          - {shapes: [64x256x3x3], weight_decay: 5e-3}
          - {shapes: [128x1024x1x1], weight_decay: 5e-3}
          - {shapes: [256x512x3x3], weight_decay: 5e-3}
        decoupled: [false, true]
        device_step: [false, true]
        amsgrad: [false, true]
        maximize: [false, true]

  # "AxB*n" stands for n tensors of that shape. Each case starts at step 1000, with nonzero moments.
  models:
    - &training {name: embedding, shapes: [50257x768], eps: 1e-6, steps: 2, start_step: 1000, device_step: true}
    - {<<: *training, name: dlrm_table, shapes: [1000000x64], amsgrad: true}
    - {<<: *training, name: llama_mlp, shapes: [11008x4096*2], decoupled: true, weight_decay: 0.1, betas: [0.9, 0.95]}
    - {<<: *training, name: llama_attention, shapes: [4096x4096*4], decoupled: true, weight_decay: 0.1, betas: [0.9, 0.95]}
    - {<<: *training, name: deepspeech_lstm, shapes: [4096x1024*4, 4096*4]}
    - {<<: *training, name: lenet, shapes: [6x1x5x5, 6, 16x6x5x5, 16, 120x400, 120, 84x120, 84, 10x84, 10]}
    - {<<: *training, name: mlp, shapes: [1024x784, 1024, 1024x1024, 1024, 10x1024, 10]}
    - {<<: *training, name: lora, shapes: [8x4096*8, 4096x8*8], decoupled: true, weight_decay: 0.01}
    - <<: *training
      name: alexnet
      weight_decay: 5e-4
      shapes: [64x3x11x11, 64, 192x64x5x5, 192, 384x192x3x3, 384, 256x384x3x3, 256x256x3x3, 256*2,
               4096x9216, 4096x4096, 4096*2, 1000x4096, 1000]
    - <<: *training
      name: resnet18
      weight_decay: 1e-4
      shapes: [64x3x7x7, 64x64x3x3*4, 128x64x3x3, 128x128x3x3*3, 128x64x1x1, 256x128x3x3, 256x256x3x3*3,
               256x128x1x1, 512x256x3x3, 512x512x3x3*3, 512x256x1x1, 64*10, 128*10, 256*10, 512*10, 1000x512, 1000]
    - <<: *training
      name: gpt2
      decoupled: true
      weight_decay: 0.1
      shapes: [50257x768, 1024x768, 768x2304*12, 768x768*12, 768x3072*12, 3072x768*12, 2304*12, 3072*12, 768*74]

  edge:
    - lr: 0.125
      betas: [0.75, 0.875]
      eps: 0.03125
      steps: 4
      pairs:
        shapes: [[1], [7], [8], [33x31], [5x0, 3x5, 0x2, 2x1x9, 0], [[]], [3x2*150, 0, 17x3*150, 0], [65537x3]]
        decay: [{weight_decay: 0}, {weight_decay: 0.5}, {weight_decay: 0.5, decoupled: true}]
        amsgrad: [false, true]
        maximize: [false, true]
        device_step: [false, true]
        start_step: [0, 5]
        skipped_steps: [[], [2], [1, 4]]
        grad_scale: [1024, null]
        view: [dense, offset, strided, transposed, padded]
        viewed: [all, params, grads]
    - shapes: [1025]
      steps: 3
      pairs:
        hyperparameters:
          - {eps: 1e-8}
          - {eps: 1e-6}
          - {eps: 1e-6, lr: 0, weight_decay: 0.1}
          - {eps: 1e-6, betas: [0.9999, 0.999999]}
          - {eps: 1e-6, betas: [0, 0]}
        data: [normal, tiny]
        start_step: [0, 1000000]
        device_step: [false, true]
        amsgrad: [false, true]

  huge:
    - {<<: *base, shapes: [2147487747], steps: 1, start_step: 3}
