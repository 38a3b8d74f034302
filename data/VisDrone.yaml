# VisDrone2019-DET (Zhu, Wen, Bian, Ling and Hu): drone photos, 6,471 to train on and 548 to validate on. Its ignored
# regions are masked in training and left out of the scores.
licence: see the publisher's terms
source: https://github.com/VisDrone/VisDrone-Dataset
path: ../datasets/VisDrone
format: visdrone

train: VisDrone2019-DET-train/images
val: VisDrone2019-DET-val/images
test: VisDrone2019-DET-test-dev/images

names: [pedestrian, people, bicycle, car, van, truck, tricycle, awning-tricycle, bus, motor]
ignore: [11]  # "others", which the dataset's toolkit does not score

layout: |
  VisDrone2019-DET-{train,val,test-dev}/images/*.jpg
  VisDrone2019-DET-{train,val,test-dev}/annotations/*.txt
