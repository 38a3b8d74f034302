# DOTA v2.0: more scenes, and three more classes than v1.0.
base: DOTA.yaml
labels: ["{split}/labelTxt-v2.0/DOTA-v2.0_{split}", "{split}/labelTxt-v2.0", "{split}/labelTxt"]
names: [plane, baseball-diamond, bridge, ground-track-field, small-vehicle, large-vehicle, ship, tennis-court,
        basketball-court, storage-tank, soccer-ball-field, roundabout, harbor, swimming-pool, helicopter,
        container-crane, airport, helipad]
