# docs/releasing.md describes this, and the variable and secrets that it reads.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  release:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write
    env:
      REPOSITORY: ${{ vars.IMAGE_REPOSITORY || 'localhost/kpx' }}
    steps:
      - uses: actions/checkout@v4
      - name: Build the wheel and the chart
        run: scripts/release "$GITHUB_REF_NAME" "$REPOSITORY"
      - uses: docker/setup-qemu-action@v3
        with:
          platforms: arm64
      - uses: docker/setup-buildx-action@v3
      - name: Build the image for amd64 and arm64
        run: |
          version=${GITHUB_REF_NAME#v}
          docker buildx build --platform linux/amd64,linux/arm64 --tag "$REPOSITORY:$version" \
            --output "type=oci,dest=dist/kpx-$version-image.tar" .
      - name: Push the image
        if: vars.IMAGE_REPOSITORY != ''
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login --username "$USERNAME" --password-stdin "${REPOSITORY%%/*}" <<<"$PASSWORD"
          docker buildx build --platform linux/amd64,linux/arm64 --tag "$REPOSITORY:${GITHUB_REF_NAME#v}" --push .
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && sha256sum kpx-* >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --title "kpx ${GITHUB_REF_NAME#v}" \
            --notes "CHANGELOG.md says what is new and what to do."
