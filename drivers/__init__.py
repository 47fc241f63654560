"""The HAL on real devices."""
