# DIOR for tuning: trains on train and scores on val, which leaves test untouched.
base: DIOR.yaml
train: ImageSets/Main/train.txt
val: ImageSets/Main/val.txt
