// Marks each guard band that holds a byte other than the poison.
KERNEL inspect(const unsigned long long* starts, int* touched, integer bands, integer bytes,
               integer poison) {
  FOR_LANES(band, bands) FOR_MINE(j, bytes) {
    if (reinterpret_cast<const unsigned char*>(starts[band])[j] != poison) touched[band] = 1;
  }
}
