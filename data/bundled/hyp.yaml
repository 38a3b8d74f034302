# The second stage of the bundled weights: the default recipe of a short run, over a wider range of scales.
optimizer: Muon
muon_lr: 0.0012
lr0: 0.0036
momentum: 0.9
nominal_batch: 8
warmup_epochs: 1
warmup_min_batches: 0
warmup_bias_lr: 0
ema_steps: 190
match_focus: 3
flipud: 0.5
transpose: 0.5
scale: 0.7
