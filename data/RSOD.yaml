# RSOD (Long, Xiao et al., Wuhan University): 976 images. It has no official split, so each class's folder is split
# 7:2:1, as in YOLO-DRS, in an order that the file names fix. Images with no XML are unlabelled, and left out.
licence: no terms stated; its authors ask to be cited
source: https://github.com/RSIA-LIESMARS-WHU/RSOD-Dataset-
path: ../datasets/RSOD
format: voc

train:
  images: &folders [aircraft/JPEGImages, oiltank/JPEGImages, overpass/JPEGImages, playground/JPEGImages]
  share: [0, 0.7]
val: {images: *folders, share: [0.7, 0.9]}
test: {images: *folders, share: [0.9, 1]}
unlabelled: skip

names: [aircraft, oiltank, overpass, playground]

layout: |
  {aircraft,oiltank,overpass,playground}/JPEGImages/*.jpg
  {aircraft,oiltank,overpass,playground}/Annotation/xml/*.xml
