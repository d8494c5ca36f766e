"""The parts of a training job that the Trainer puts together."""
