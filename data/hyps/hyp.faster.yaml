# Faster and Lightweight (2023). The paper states these values and leaves the rest at YOLOv5's. Train with --batch 8.
base: hyp.scratch-low.yaml
optimizer: SGD
lr0: 0.01
momentum: 0.937
weight_decay: 0.0005
warmup_epochs: 3.0
warmup_bias_lr: 0.1
