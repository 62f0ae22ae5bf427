family: lstm
suites:
  # Up to hidden size 192 cuDNN uses a kernel that is too inaccurate for float32. Those sizes are in `edge`.
  quick:
    - {batch: 3, steps: 7, hidden: 200, input_size: 13, bias: true}
    - {batch: 1, steps: 1, hidden: 193, input_mode: skip, bias: true}
    - {batch: 2, steps: 20, hidden: 208, input_mode: skip}
    # Short sequences expose lost precision in the gates, long ones in the weight gradients.
    - {batch: 32, steps: 2, hidden: 256, input_size: 64, bias: true}
    # Views of every input and upstream gradient, linear mode without a bias, and an input wider than the state.
    - {batch: 3, steps: 2, hidden: 200, input_size: 8, bias: true, view: strided}
    - {batch: 3, steps: 1, hidden: 200, input_mode: skip, view: transposed}
    - {batch: 3, steps: 1, hidden: 200, input_size: 208, view: offset}

  # DeepBench's 22 shapes, in skip mode as MIOpen tests them and in linear mode as nn.LSTM runs them.
  full:
    - grid:
        shape: &deepbench
          - {hidden: 256, batch: 16, steps: 150}
          - {hidden: 256, batch: 32, steps: 150}
          - {hidden: 256, batch: 64, steps: 150}
          - {hidden: 1536, batch: 8, steps: 50}
          - {hidden: 1536, batch: 16, steps: 50}
          - {hidden: 1536, batch: 32, steps: 50}
        input_mode: [skip, linear]
    - steps: 25
      grid:
        hidden: [512, 1024, 2048, 4096]
        batch: [16, 32, 64, 128]
        input_mode: [skip, linear]

  models:
    - grid: {shape: *deepbench}
    - steps: 25
      grid:
        hidden: [512, 1024, 2048, 4096]
        batch: [16, 32, 64, 128]

  edge:
    - pairs:
        size:
          - {batch: 1, steps: 1, hidden: 1}
          - {batch: 1, steps: 6, hidden: 7, input_size: 3}
          - {batch: 5, steps: 1, hidden: 17}
          - {batch: 3, steps: 5, hidden: 8, input_size: 129}
          - {batch: 17, steps: 3, hidden: 100}
          - {batch: 16, steps: 4, hidden: 256}
        input_mode: [linear, skip]
        bias: [false, true]
        view: [dense, offset, strided, transposed, padded]
        viewed: [all, x, h0, c0, w_hh, dy]
        backward_twice: [false, true]
    - {batch: 8, steps: 5, hidden: 32, bias: true, data: saturating, grid: {input_mode: [linear, skip]}}
    # steps, batch, and their product above 2¹⁶.
    - {batch: 1, steps: 65537, hidden: 4}
    - {batch: 65537, steps: 2, hidden: 4, bias: true}
    - {batch: 300, steps: 220, hidden: 8}

  # The gates of all steps hold more than 2³¹ elements.
  huge:
    - {batch: 131200, steps: 32, hidden: 128, input_size: 8}
