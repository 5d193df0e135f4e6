"""Running a model one range of layers at a time, to calibrate it and to measure it."""
