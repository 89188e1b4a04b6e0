"""What the server tells about itself: metrics, alerts and the status page."""
