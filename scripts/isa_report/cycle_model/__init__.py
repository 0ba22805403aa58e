"""A model of the cycles that a main loop takes on one compute unit. See docs/internals/cycle-model.md."""
