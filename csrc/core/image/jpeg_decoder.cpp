#include <stdexcept>

#include "core/image/jpeg.h"

#ifdef FASTCOLLATE_JPEG

#include <algorithm>
#include <csetjmp>
#include <cstdio>
// It needs <cstdio> first.
#include <jpeglib.h>

namespace fastcollate::image {
namespace {

// Chroma is upsampled from its neighbours, so the edge of a narrowed row comes out differently.
constexpr int64_t kMargin = 4;
// In a row of a few pixels the library upsamples in another way.
constexpr int64_t kNarrowest = 16;

class Decoder {
 public:
  Decoder() {
    state_.err = jpeg_std_error(&errors_);
    state_.client_data = &escape_;
    errors_.error_exit = escape;
    errors_.emit_message = [](j_common_ptr state, int level) {
      if (level < 0) escape(state);  // a warning, which means damage
    };
  }
  Decoder(const Decoder&) = delete;
  ~Decoder() { jpeg_destroy_decompress(&state_); }

  void start(std::string_view bytes, Size size, int channels) {
    attempt([&] {
      jpeg_create_decompress(&state_);
      jpeg_mem_src(&state_, reinterpret_cast<const unsigned char*>(bytes.data()),
                   static_cast<unsigned long>(bytes.size()));
      jpeg_read_header(&state_, TRUE);
    });
    require(Size{state_.image_height, state_.image_width} == size);
    state_.out_color_space = channels == 1 ? JCS_GRAYSCALE : JCS_EXT_RGBX;
    attempt([&] { jpeg_start_decompress(&state_); });
  }

  View decode(std::string_view bytes, Size size, const Rect& rect, int channels) {
    start(bytes, size, channels);

    const int64_t stop = std::min(std::max(rect.cols.stop() + kMargin, kNarrowest), size.width);
    const int64_t first =
        std::max<int64_t>(std::min(rect.cols.start - kMargin, stop - kNarrowest), 0);
    auto left = static_cast<JDIMENSION>(first), width = static_cast<JDIMENSION>(stop - first);
    require(has_every_bit());
    attempt(
        [&] { jpeg_crop_scanline(&state_, &left, &width); });  // which widens them to whole blocks

    const View rows = View::allocate({rect.rows.length, width}, channels);
    attempt([&] {
      if (rect.rows.start) jpeg_skip_scanlines(&state_, static_cast<JDIMENSION>(rect.rows.start));
      for (int64_t row = 0; row < rect.rows.length; ++row) {
        JSAMPROW line = rows.writable(row);
        jpeg_read_scanlines(&state_, &line, 1);
      }
    });
    require(state_.output_scanline == rect.rows.stop());
    return rows.cropped({{0, rect.rows.length}, {rect.cols.start - left, rect.cols.length}});
  }

 private:
  static void require(bool condition) {
    if (!condition) throw std::runtime_error("the JPEG is damaged or unusual");
  }

  [[noreturn]] static void escape(j_common_ptr state) {
    std::longjmp(*static_cast<std::jmp_buf*>(state->client_data), 1);
  }

  // The library reports errors by a jump, so `calls` must make nothing that has a destructor.
  template <class Calls>
  void attempt(const Calls& calls) {
    if (setjmp(escape_)) require(false);
    calls();
  }

  // A progressive file that lacks some is smoothed, differently by each version of the library.
  bool has_every_bit() const {
    for (int channel = 0; state_.coef_bits && channel < state_.num_components; ++channel) {
      const int* missing = state_.coef_bits[channel];
      if (std::count(missing, missing + DCTSIZE2, 0) < DCTSIZE2) return false;
    }
    return true;
  }

  jpeg_decompress_struct state_{};
  jpeg_error_mgr errors_{};
  std::jmp_buf escape_;
};

}  // namespace

View decode(std::string_view bytes, const JpegHeader& header, const Rect& rect, int channels) {
  return Decoder().decode(bytes, header.size, rect, channels);
}

bool has_valid_tables(std::string_view bytes, const JpegHeader& header) {
  try {
    Decoder().start(bytes, header.size, header.channels);
  } catch (const std::runtime_error&) {
    return false;
  }
  return true;
}

#define FASTCOLLATE_QUOTED(text) #text
#define FASTCOLLATE_TEXT_OF(macro) FASTCOLLATE_QUOTED(macro)

const char* jpeg_decoder() { return "libjpeg-turbo " FASTCOLLATE_TEXT_OF(LIBJPEG_TURBO_VERSION); }

}  // namespace fastcollate::image

#else

namespace fastcollate::image {

View decode(std::string_view, const JpegHeader&, const Rect&, int) {
  throw std::runtime_error("this build has no JPEG decoder");
}

bool has_valid_tables(std::string_view, const JpegHeader&) { return false; }

const char* jpeg_decoder() { return nullptr; }

}  // namespace fastcollate::image

#endif
