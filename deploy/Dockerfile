# One image with both programs. Its context is dist/: see `make image`.
FROM scratch
ARG TARGETARCH
COPY metarelay-cloud-linux-${TARGETARCH} /usr/local/bin/metarelay-cloud
COPY metarelay-edge-linux-${TARGETARCH} /usr/local/bin/metarelay-edge
ENV PATH=/usr/local/bin
USER 65532:65532
CMD ["metarelay-cloud"]
