# YOLOv5s with a stride-4 level for tiny objects. Training fits the anchors.
nc: 80
depth_multiple: 0.33
width_multiple: 0.50
anchors: 3

# Rows: source, repeats, layer, arguments.
backbone:
  - [-1, 1, Conv, [64, 6, 2, 2]]  # 0
  - [-1, 1, Conv, [128, 3, 2]]  # 1
  - [-1, 3, C3, [128]]  # 2
  - [-1, 1, Conv, [256, 3, 2]]  # 3
  - [-1, 6, C3, [256]]  # 4
  - [-1, 1, Conv, [512, 3, 2]]  # 5
  - [-1, 9, C3, [512]]  # 6
  - [-1, 1, Conv, [1024, 3, 2]]  # 7
  - [-1, 3, C3, [1024]]  # 8
  - [-1, 1, SPPF, [1024, 5]]  # 9

head:
  - [-1, 1, Conv, [512, 1, 1]]  # 10
  - [-1, 1, nn.Upsample, [None, 2, nearest]]  # 11
  - [[-1, 6], 1, Concat, [1]]  # 12
  - [-1, 3, C3, [512, False]]  # 13
  - [-1, 1, Conv, [256, 1, 1]]  # 14
  - [-1, 1, nn.Upsample, [None, 2, nearest]]  # 15
  - [[-1, 4], 1, Concat, [1]]  # 16
  - [-1, 3, C3, [256, False]]  # 17
  - [-1, 1, Conv, [128, 1, 1]]  # 18
  - [-1, 1, nn.Upsample, [None, 2, nearest]]  # 19
  - [[-1, 2], 1, Concat, [1]]  # 20
  - [-1, 1, C3, [128, False]]  # 21
  - [-1, 1, Conv, [128, 3, 2]]  # 22
  - [[-1, 18], 1, Concat, [1]]  # 23
  - [-1, 3, C3, [256, False]]  # 24
  - [-1, 1, Conv, [256, 3, 2]]  # 25
  - [[-1, 14], 1, Concat, [1]]  # 26
  - [-1, 3, C3, [512, False]]  # 27
  - [-1, 1, Conv, [512, 3, 2]]  # 28
  - [[-1, 10], 1, Concat, [1]]  # 29
  - [-1, 3, C3, [1024, False]]  # 30
  - [[21, 24, 27, 30], 1, Detect, [nc, anchors]]  # 31
