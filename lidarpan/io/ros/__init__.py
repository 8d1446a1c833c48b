"""Results as standard ROS 2 messages, built without ROS."""
