"""Run both sides, measure, calibrate and judge."""
