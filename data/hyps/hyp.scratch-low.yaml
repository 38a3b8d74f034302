# YOLOv5's default recipe, whole. A key that a --hyp file leaves out takes the value here.
optimizer: SGD  # or Adam, AdamW, Muon
lr0: 0.01  # first learning rate
lrf: 0.01  # last learning rate, as a fraction of lr0
momentum: 0.937  # or Adam's first beta
weight_decay: 0.0005
nominal_batch: 64  # images summed in each step
ema_steps: 2000  # steps over which the weight average's decay rises

warmup_epochs: 3.0
warmup_min_batches: 100
warmup_momentum: 0.8
warmup_bias_lr: 0.1

box: 0.05  # the three loss gains
obj: 1.0
cls: 0.5
obj_pw: 1.0  # weights of positives in the two cross-entropies
cls_pw: 1.0
fl_gamma: 0.0  # above 0 makes them focal
anchor_t: 4.0  # largest side ratio between a label and its anchors
match_focus: 0.0  # above 0, a label's better matches weigh more, by their overlap to this power
inherit_boxes: false  # take the box and objectness outputs of starting weights that have other classes

hsv_h: 0.015  # color jitter
hsv_s: 0.7
hsv_v: 0.4
degrees: 0.0  # ranges of the warp
translate: 0.1
scale: 0.5
shear: 0.0
perspective: 0.0
fliplr: 0.5  # probabilities
flipud: 0.0
transpose: 0.0
mosaic: 1.0
mixup: 0.0
copy_paste: 0.0  # needs labels with outlines
