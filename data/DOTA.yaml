# DOTA v1.0 (Xia, Bai, Ding et al.), horizontal boxes. Trains on crops and validates on whole scenes.
licence: academic use only
source: https://captain-whu.github.io/DOTA
path: ../datasets/DOTA
format: dota
protocol: dota
crop: 1024

train: train/images
val: val/images
test: test/images  # unlabelled: use val.py --task test --save-dota
labels: ["{split}/labelTxt-v1.0/labelTxt", "{split}/labelTxt-v1.0", "{split}/labelTxt"]

names: [plane, baseball-diamond, bridge, ground-track-field, small-vehicle, large-vehicle, ship, tennis-court,
        basketball-court, storage-tank, soccer-ball-field, roundabout, harbor, swimming-pool, helicopter]

layout: |
  {train,val,test}/images/*.png (subfolders are fine)
  {train,val}/labelTxt/*.txt, or as downloaded: labelTxt-v1.0/labelTxt/,
    labelTxt-v1.5/DOTA-v1.5_{train,val}/ or labelTxt-v2.0/DOTA-v2.0_{train,val}/
