# The image for jobset.yaml, with the code and the configs. It is also the base image for launch_xpk.sh, which
# adds the current code at each launch. From the top of the checkout:
#
#   docker build --platform linux/amd64 -f end_to_end/tpu/Dockerfile -t IMAGE . && docker push IMAGE

FROM python:3.12-slim

WORKDIR /app
COPY pyproject.toml requirements.txt setup.py ./
COPY MaxText MaxText
COPY configs configs
RUN pip install --no-cache-dir --editable '.[tpu,hf,parquet,sentencepiece]'
