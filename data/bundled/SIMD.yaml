# SIMD in the classes of the bundled weights. The publisher's validation and testing lists stay out of training.
base: ../SIMD.yaml
train: training.txt
val: [validation.txt, testing.txt]
test: null
labels: null
names: [car, truck, van, longvehicle, bus, airliner, propeller, trainer, chartered, fighter, other, stairtruck,
        pushbacktruck, helicopter, boat, airplane, ship, vehicle]
aliases: {car: vehicle, truck: vehicle, van: vehicle, longvehicle: vehicle, bus: vehicle, other: vehicle,
          stairtruck: vehicle, pushbacktruck: vehicle, airliner: airplane, propeller: airplane, trainer: airplane,
          chartered: airplane, fighter: airplane, boat: ship}
ignore: [helicopter, storage-tank, baseball-diamond, tennis-court, basketball-court, ground-track-field, harbor, bridge]
