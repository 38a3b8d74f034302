# DIOR in the classes of the bundled weights. Its harbors are whole ports, where NWPU's are single piers.
base: ../DIOR.yaml
test: null
protocol: coco
names: [airplane, ship, storage-tank, baseball-diamond, tennis-court, basketball-court, ground-track-field, bridge,
        vehicle]
aliases: {baseballfield: baseball-diamond}
ignore: [airport, chimney, dam, Expressway-Service-area, Expressway-toll-station, golffield, harbor, overpass, stadium,
         trainstation, windmill]
