# DIOR-R (Cheng, Wang, Li et al.): DIOR's images and splits, with oriented boxes. Train with --box-type oriented.
base: DIOR.yaml
labels: Annotations/Oriented Bounding Boxes

layout: |
  ImageSets/Main/{train,val,test}.txt
  JPEGImages-trainval/*.jpg and JPEGImages-test/*.jpg (or JPEGImages/*.jpg)
  Annotations/Oriented Bounding Boxes/*.xml
