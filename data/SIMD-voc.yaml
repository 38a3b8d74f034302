# The copy of SIMD whose labels are Pascal VOC XML.
base: SIMD.yaml
format: voc
