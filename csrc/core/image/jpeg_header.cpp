// Walks a JPEG's segments, to learn its size and whether it is plain and whole.
#include <cstring>
#include <fstream>

#include "core/image/jpeg.h"

namespace fastcollate::image {
namespace {

using namespace std::string_view_literals;

constexpr uintmax_t kLargestFile = 64 << 20;

enum Marker {
  kBaseline = 0xc0,
  kProgressive = 0xc2,
  kHuffmanTables = 0xc4,
  kFirstRestart = 0xd0,
  kEnd = 0xd9,
  kScan = 0xda,
  kQuantization = 0xdb,
  kRestartInterval = 0xdd,
  kApplication = 0xe0,
  kComment = 0xfe
};

int byte_at(std::string_view bytes, size_t at) { return static_cast<uint8_t>(bytes[at]); }
int word_at(std::string_view bytes, size_t at) {
  return byte_at(bytes, at) << 8 | byte_at(bytes, at + 1);
}
bool starts_with(std::string_view bytes, std::string_view start) {
  return bytes.substr(0, start.size()) == start;
}

// Decoding stops below the crop. Past that, Pillow fails only at a missing end or a stray marker.
bool scan_is_whole(std::string_view scan) {
  for (size_t at = 0; (at = scan.find('\xff', at)) < scan.size() - 1; at += 2) {
    const int marker = byte_at(scan, at + 1);
    if (marker != 0 && (marker & ~7) != kFirstRestart) return marker == kEnd;
  }
  return false;
}

std::optional<JpegHeader> read_frame(std::string_view frame) {
  if (frame.size() < 9 || byte_at(frame, 0) != 8) return std::nullopt;
  const Size size{word_at(frame, 1), word_at(frame, 3)};
  const int channels = byte_at(frame, 5);
  if (!size.height || !size.width || (channels != 1 && channels != 3) ||
      frame.size() != 6 + 3 * static_cast<size_t>(channels)) {
    return std::nullopt;
  }
  // 4:4:4, 4:2:2 or 4:2:0. Versions of the library differ in how they upsample the rest.
  const int luma = byte_at(frame, 7);
  const bool usual = channels == 1 ? luma == 0x11
                                   : (luma == 0x11 || luma == 0x21 || luma == 0x22) &&
                                         byte_at(frame, 10) == 0x11 && byte_at(frame, 13) == 0x11;
  return JpegHeader{size, channels, usual && jpeg_decoder()};
}

}  // namespace

std::optional<JpegHeader> read_header(std::string_view bytes) {
  if (!starts_with(bytes, "\xff\xd8"sv)) return std::nullopt;
  std::optional<JpegHeader> header;
  std::string plain_metadata;
  const size_t total = bytes.size();
  bool has_metadata = false, progressive = false;
  for (bytes.remove_prefix(2); bytes.size() > 4 && byte_at(bytes, 0) == 0xff;) {
    const int marker = byte_at(bytes, 1);
    const auto length = static_cast<size_t>(word_at(bytes, 2));
    if (length < 2 || length + 2 >= bytes.size()) break;
    const std::string_view segment = bytes.substr(4, length - 2);
    bytes.remove_prefix(length + 2);
    if (marker == kScan && header) {
      header->has_metadata = has_metadata;
      header->plain_metadata = std::move(plain_metadata);
      header->progressive = progressive;
      header->length = total - bytes.size();
      // A file of several scans is read to its end before the first row comes out.
      header->decodable = header->decodable && (progressive || scan_is_whole(bytes));
      return header;
    }
    if (marker == kApplication || marker == kComment)
      plain_metadata.append(segment.data() - 4, length + 2);
    if (marker >= kBaseline && marker <= kProgressive) {
      if (header || !(header = read_frame(segment))) break;
      progressive = marker == kProgressive;
    } else if ((marker & ~15) == kApplication) {
      has_metadata |=
          marker != kApplication || segment.size() < 14 || !starts_with(segment, "JFIF"sv);
    } else if (marker != kHuffmanTables && marker != kQuantization && marker != kRestartInterval &&
               marker != kComment) {
      break;
    }
  }
  return std::nullopt;
}

std::string read_jpeg_file(const std::filesystem::path& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error || size > kLargestFile) return {};
  std::ifstream file(path, std::ios::binary);
  if (file.peek() != 0xff) return {};
  std::string bytes(static_cast<size_t>(size), '\0');
  if (!file.read(bytes.data(), static_cast<std::streamsize>(size))) return {};
  return bytes;
}

}  // namespace fastcollate::image
