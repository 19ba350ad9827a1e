name: release

on:
  push:
    tags: ["v*"]

# Each job asks for what it needs. In those that can publish, the project's code runs only inside the image build.
permissions: {}

defaults:
  run:
    shell: bash

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
    outputs:
      version: ${{ steps.files.outputs.version }}
      registry: ${{ steps.files.outputs.registry }}
      image: ${{ steps.files.outputs.image }}
    steps:
    - uses: actions/checkout@v5
      with: {persist-credentials: false}
    - name: Refuse to publish a version twice
      env:
        GH_TOKEN: ${{ github.token }}
      run: |
        if gh release view "$GITHUB_REF_NAME" > /dev/null 2>&1; then
          echo "$GITHUB_REF_NAME has been released already: give the change a new version" >&2
          exit 1
        fi
    - run: sudo apt-get update && sudo apt-get install -y gcc-aarch64-linux-gnu
    - run: make setup
    - id: files
      name: Check the tag, and build the wheels and the chart
      run: >-
        .venv/bin/python -m deploy.release "$GITHUB_REF_NAME"
        --repository "$GITHUB_REPOSITORY" --server "$GITHUB_SERVER_URL" | tee -a "$GITHUB_OUTPUT"
    - uses: actions/upload-artifact@v4
      with: {name: dist, path: dist, if-no-files-found: error}

  test:
    needs: build
    permissions:
      contents: read
    uses: ./.github/workflows/test.yaml

  # The chart goes after the image, so that it never names one that is missing.
  registry:
    needs: [build, test]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    env:
      VERSION: ${{ needs.build.outputs.version }}
      REGISTRY: ${{ needs.build.outputs.registry }}
      IMAGE: ${{ needs.build.outputs.image }}
    steps:
    - uses: actions/checkout@v5
      with: {persist-credentials: false}
    - uses: actions/download-artifact@v4
      with: {name: dist, path: dist}
    - uses: docker/setup-qemu-action@v3
      with: {platforms: arm64}
    - uses: docker/setup-buildx-action@v3
    - name: Log in
      env:
        TOKEN: ${{ github.token }}
      run: |
        docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
        helm registry login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
    - name: Publish the image
      run: >-
        docker buildx build --file deploy/Dockerfile --platform linux/amd64,linux/arm64
        --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
        --label "org.opencontainers.image.revision=$GITHUB_SHA"
        --label "org.opencontainers.image.version=$VERSION"
        --tag "$IMAGE:$VERSION" --push .
    - name: Publish the chart
      run: helm push "dist/gpuslice-$VERSION.tgz" "oci://$IMAGE/charts"

  announce:
    needs: registry
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
    - uses: actions/download-artifact@v4
      with: {name: dist, path: dist}
    - name: Publish the wheels in a GitHub release
      env:
        GH_TOKEN: ${{ github.token }}
        GH_REPO: ${{ github.repository }}
        PRERELEASE: ${{ contains(github.ref_name, '-') }}
      run: >-
        gh release create "$GITHUB_REF_NAME" --verify-tag --prerelease="$PRERELEASE" --notes-file dist/notes.md
        dist/*.whl dist/*.tar.gz dist/*.tgz
