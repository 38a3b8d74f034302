# DOTA in the classes of the bundled weights, for scoring only: its terms exclude it from their training.
base: ../DOTA.yaml
protocol: coco
names: [airplane, ship, storage-tank, baseball-diamond, tennis-court, basketball-court, ground-track-field, harbor,
        bridge, vehicle]
aliases: {plane: airplane, small-vehicle: vehicle, large-vehicle: vehicle}
ignore: [soccer-ball-field, roundabout, swimming-pool, helicopter]
