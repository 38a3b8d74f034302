# DOTA v1.5: the same scenes, with tiny objects labelled too, and one more class.
base: DOTA.yaml
count_difficult: true  # as the devkit's v1.5 scripts do; its v1.0 scripts ignore difficult objects
labels: ["{split}/labelTxt-v1.5/DOTA-v1.5_{split}", "{split}/labelTxt-v1.5", "{split}/labelTxt"]
names: [plane, baseball-diamond, bridge, ground-track-field, small-vehicle, large-vehicle, ship, tennis-court,
        basketball-court, storage-tank, soccer-ball-field, roundabout, harbor, swimming-pool, helicopter,
        container-crane]
