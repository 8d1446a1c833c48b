"""Write a `folder` dataset whose boxes have two classes that the starter lacks. Simulated scans stand in for yours."""

from pathlib import Path

import numpy as np

from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings

settings = SimulatorSettings(seed=7, beams=32, scene_frames=1, train_frames=40, val_frames=8)
for split in ("train", "val"):
    streets = SimulatedStreets(split, settings)
    split_directory = Path("my_data", split)
    (split_directory / "points").mkdir(parents=True)
    (split_directory / "labels").mkdir()
    for number in range(len(streets)):
        sample = streets[number]
        vehicles = sample.boxes[sample.boxes.label == streets.info.taxonomy.box_classes.index("vehicle")]
        names = np.where(vehicles.size[:, 2] < 1.9, "low_vehicle", "tall_vehicle")
        np.save(split_directory / "points" / f"{number:06}.npy", sample.points[:, :4])
        # One line a box: x y z length width height yaw class
        np.savetxt(
            split_directory / "labels" / f"{number:06}.txt", np.column_stack([vehicles.geometry, names]), fmt="%s"
        )
