// Decodes a rectangle of a JPEG, with libjpeg-turbo if the build has it.
//
// Only a plain, whole file is taken. Pillow gets every other, so its pixels and errors stand.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "core/image/view.h"

namespace fastcollate::image {

struct JpegHeader {
  Size size;
  int channels;
  bool decodable;  // by `decode`
  bool progressive = false;
  // Whether it has any segment of metadata but a whole JFIF one. Only Pillow can say if it takes
  // those.
  bool has_metadata = false;
  size_t length = 0;                // in bytes, up to the pixels
  std::string plain_metadata = {};  // its JFIF segments and comments
};

// Null unless it is a grey or colour JPEG, in good order up to its pixels.
std::optional<JpegHeader> read_header(std::string_view bytes);

// Empty if it cannot be read, does not start as a JPEG does, or is very large.
std::string read_jpeg_file(const std::filesystem::path& path);

// For a file that is `decodable`. A grey one may be read as three channels. Throws
// std::runtime_error at any sign of damage.
View decode(std::string_view bytes, const JpegHeader& header, const Rect& rect, int channels);

// For a file that is `decodable` and not progressive. Returns whether the library takes its tables.
// If so, nothing in the rest of the file can make Pillow raise.
bool has_valid_tables(std::string_view bytes, const JpegHeader& header);

// Its name and version, or null if the build has none.
const char* jpeg_decoder();

}  // namespace fastcollate::image
