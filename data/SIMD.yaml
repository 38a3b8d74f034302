# SIMD (Haroon, Shahzad and Fraz): 5,000 images of 1024 x 768. Images 1-4000 are the publisher's training and
# validation lists, and 4001-5000 its test list. Trains on the first and scores on the second, as papers do.
licence: no terms stated
source: https://github.com/ihians/simd
path: ../datasets/SIMD
format: yolo

train: {images: ., numbers: [1, 4000]}
val: {images: ., numbers: [4001, 5000]}
test: {images: ., numbers: [4001, 5000]}
labels: .
unlabelled: skip

names: [car, truck, van, longvehicle, bus, airliner, propeller, trainer, chartered, fighter, other, stairtruck,
        pushbacktruck, helicopter, boat]
aliases:
  PropellerAircraft: propeller
  TrainerAircraft: trainer
  CharteredAircraft: chartered
  FighterAircraft: fighter
  Others: other

layout: |
  0001.jpg ... 5000.jpg and 0001.txt ... 5000.txt, in any subfolders
  (for the copy with .xml labels, use SIMD-voc.yaml)
