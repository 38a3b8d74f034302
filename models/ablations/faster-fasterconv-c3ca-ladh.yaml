# Faster and Lightweight: FasterConv, C3CA and LADH.
base: faster-fasterconv-c3ca.yaml
layers:
  24: [[17, 20, 23], 1, LADH, [nc, anchors]]
