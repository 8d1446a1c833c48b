"""ROS 1 and 2 bags and MCAP files. The entry point is `lidarpan.io.bags.reader.Bag`."""
