"""The parts of check.sh. Each runs in processes of its own, so that it meets a fresh GPU as a job does."""
