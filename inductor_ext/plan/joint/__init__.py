"""What has to be settled on the joint graph, before it is parted into the two passes."""
