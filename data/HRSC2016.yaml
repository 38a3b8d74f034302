# HRSC2016 (Liu, Yuan, Weng and Yang): ships, as one class, with horizontal and oriented boxes. Trains on trainval and
# scores on test, as papers do.
licence: see the publisher's terms
source: https://www.kaggle.com/datasets/guofeng/hrsc2016
path: ../datasets/HRSC2016
format: hrsc
protocol: voc07
count_difficult: true  # as MMRotate does

train: ImageSets/trainval.txt
val: ImageSets/test.txt
test: ImageSets/test.txt
images: FullDataSet/AllImages
labels: FullDataSet/Annotations

names: [ship]

layout: |
  ImageSets/{trainval,test}.txt
  FullDataSet/AllImages/*.bmp
  FullDataSet/Annotations/*.xml
