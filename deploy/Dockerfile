# For a CPU. From the checkout's root: docker build -f deploy/Dockerfile -t edge-tad .
FROM python:3.12-slim
RUN --mount=target=/source pip install --no-cache-dir "/source[can]" \
    && useradd --system --create-home --groups video edge-tad \
    && install -d -o edge-tad /var/lib/edge-tad
USER edge-tad
VOLUME /var/lib/edge-tad
ENTRYPOINT ["edge-tad"]
CMD ["watch", "/etc/edge-tad/site.toml", "--out", "/var/lib/edge-tad"]
