"""From a step's samples to a batch on the device."""
