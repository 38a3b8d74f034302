# RSOD in the classes of the bundled weights.
base: ../RSOD.yaml
names: [airplane, storage-tank, ground-track-field]
aliases: {aircraft: airplane, oiltank: storage-tank, playground: ground-track-field}
ignore: [overpass, ship, baseball-diamond, tennis-court, basketball-court, harbor, bridge, vehicle]
