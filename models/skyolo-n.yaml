# skyolo-s at nano width.
base: skyolo-s.yaml
width_multiple: 0.25
