"""The schedules that the cuda and opencl targets share."""
