family: rnn_cell
suites:
  quick:
    - {batch: 4, input_size: 23, state_size: 5, hidden: 25, grid: {activation: [tanh, relu, identity], bias: [row, batch]}}
    - {batch: 1, input_size: 100, hidden: 100}
    - {batch: 16, input_size: 33, hidden: 64, activation: identity, data: subnormal}
    - {batch: 64, input_size: 512, hidden: 256, grid: {activation: [tanh, relu]}}
    # Views of every input and of the upstream gradient. Each activation has one, since a runner may support only that.
    - {batch: 3, input_size: 7, state_size: 11, hidden: 5, view: strided, grid: {activation: [tanh, relu, identity]}}
    - {batch: 3, input_size: 7, state_size: 11, hidden: 5, bias: batch, view: transposed}
    - {batch: 4, input_size: 16, hidden: 8, view: offset}

  # The cases of MegEngine's tests, then its record-and-replay cases. With batch 1 the two bias forms are the same case.
  full:
    - grid:
        activation: [identity, relu, tanh]
        batch: [1, 4]
        input_size: [3, 4, 5, 23, 100]
        state_size: [5, 23, 100]
        hidden: [3, 6, 25, 100]
        bias: [row, batch]
    - batch: 1
      grid:
        activation: [identity, relu, tanh]
        size:
          - {input_size: 100, state_size: 100, hidden: 10}
          - {input_size: 34, state_size: 34, hidden: 15}
          - {input_size: 73, state_size: 73, hidden: 25}

  # DeepBench's vanilla RNNs, and two sizes common in speech and control.
  models:
    - activation: relu
      grid:
        batch: [16, 64, 128]
        size:
          - {input_size: 1760, hidden: 1760}
          - {input_size: 2048, hidden: 2048}
          - {input_size: 2560, hidden: 2560}
    - {batch: 1, input_size: 64, hidden: 64}
    - {batch: 32, input_size: 161, hidden: 800}
    - {batch: 256, input_size: 4096, hidden: 4096}

  edge:
    - pairs:
        size:
          - {batch: 1, input_size: 1, hidden: 1}
          - {batch: 7, input_size: 1, state_size: 9, hidden: 8}
          - {batch: 2, input_size: 15, state_size: 1, hidden: 17}
          - {batch: 33, input_size: 16, hidden: 1}
          - {batch: 16, input_size: 128, hidden: 64}
        activation: [tanh, relu, identity]
        bias: [row, batch]
        data: [normal, subnormal, saturating, nan]
        view: [dense, offset, strided, transposed, padded]
        viewed: [all, x, h, w_ih, w_hh, b_ih, dy]
        backward_twice: [false, true]
    - grid:
        size:
          - {batch: 65537, input_size: 3, hidden: 5}
          - {batch: 3, input_size: 65537, hidden: 5}
          - {batch: 3, input_size: 5, state_size: 4, hidden: 65537}
        activation: [tanh, relu]

  huge:
    - {batch: 524800, input_size: 4096, hidden: 16}
