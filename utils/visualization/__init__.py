"""Drawing boxes on images, cropping objects, and plotting charts."""
