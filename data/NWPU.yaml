# NWPU VHR-10 (Cheng, Han et al.): 650 labelled images. It has no official split; the lists fix 390 / 130 / 130.
licence: CC BY-NC 4.0
source: https://gcheng-nwpu.github.io
path: ../datasets/NWPU VHR-10 dataset
format: nwpu

train: {images: positive image set, only: lists/NWPU-train.txt}
val: {images: positive image set, only: lists/NWPU-val.txt}
test: {images: positive image set, without: [lists/NWPU-train.txt, lists/NWPU-val.txt]}
unlabelled: skip

names: [airplane, ship, storage-tank, baseball-diamond, tennis-court, basketball-court, ground-track-field, harbor,
        bridge, vehicle]

layout: |
  positive image set/*.jpg
  ground truth/*.txt
