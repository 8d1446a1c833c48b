"""nuScenes: keyframes with their sweeps, boxes, point labels and map."""
