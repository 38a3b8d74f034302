# DIOR (Li, Wan, Cheng et al.): 23,463 images of 800 x 800. Trains on train + val and scores on test, as papers do.
licence: CC BY-NC 4.0
source: https://gcheng-nwpu.github.io
path: ../datasets/DIOR
format: voc
protocol: voc07

train: [ImageSets/Main/train.txt, ImageSets/Main/val.txt]
val: ImageSets/Main/test.txt
test: ImageSets/Main/test.txt
images: [JPEGImages-trainval, JPEGImages-test, JPEGImages]
labels: [Annotations/Horizontal Bounding Boxes, Annotations]
unlabelled: skip
check_size: false  # the horizontal and the oriented files of 33 images state different heights

names: [airplane, airport, baseballfield, basketballcourt, bridge, chimney, dam, Expressway-Service-area,
        Expressway-toll-station, golffield, groundtrackfield, harbor, overpass, ship, stadium, storagetank,
        tenniscourt, trainstation, vehicle, windmill]

layout: |
  ImageSets/Main/{train,val,test}.txt
  JPEGImages-trainval/*.jpg and JPEGImages-test/*.jpg (or JPEGImages/*.jpg)
  Annotations/Horizontal Bounding Boxes/*.xml (or Annotations/*.xml)
