"""The processes of a job: how they find each other, agree, watch each other and leave together."""
