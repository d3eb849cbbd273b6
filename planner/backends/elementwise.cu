// Applies the formula element by element, for any strides. With no epilogue it is a converting copy. Elements beyond
// the source's extent read as zero, which pads copies and fills unowned rows.
//
// The text before this file defines the types SOURCE, OUT and MATH, the numbers TERMS and HALVES, the expressions
// COLUMN, IS_WANTED, IMAGINARY_PART and BEFORE_ACTIVATION, and the statements ACTIVATE. No header is included, so
// NVRTC alone can build it for any GPU.

typedef signed char int8;
typedef unsigned char uint8;
typedef int int32;
typedef long long int64;
typedef float float32;
typedef double float64;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
struct float8_e4m3fn { unsigned char bits; };
struct float8_e5m2 { unsigned char bits; };

template <class T> struct Complex {
  T re, im;
  __device__ Complex(T re = 0, T im = 0) : re(re), im(im) {}
  template <class U> __device__ Complex(Complex<U> z) : re(z.re), im(z.im) {}
  __device__ Complex operator+(Complex z) const { return Complex(re + z.re, im + z.im); }
  __device__ Complex operator*(Complex z) const { return Complex(re * z.re - im * z.im, re * z.im + im * z.re); }
  __device__ Complex operator*(T x) const { return Complex(re * x, im * x); }
  __device__ bool operator!=(T x) const { return re != x || im != 0; }
};
typedef Complex<float> complex64;
typedef Complex<double> complex128;

// Reading: every element widens exactly.

template <class T> __device__ T value(T x) { return x; }
__device__ float value(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
__device__ float value(bfloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ float value(float8_e5m2 x) { return value(float16{(unsigned short)(x.bits << 8)}); }
__device__ float value(float8_e4m3fn x) {
  if ((x.bits & 0x7f) == 0x7f) return __uint_as_float(0x7fc00000);
  // Placed in a float16, the fields keep their meaning, subnormals too, with an exponent bias 8 too large.
  return value(float16{(unsigned short)((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)}) * 256.f;
}

// Writing: one rounding, to nearest even.

// Rounding to odd first keeps a later rounding to a narrower type correct.
__device__ float narrowed(float x) { return x; }
__device__ float narrowed(double x) {
  float truncated = __double2float_rz(x);
  return truncated == x ? truncated : __uint_as_float(__float_as_uint(truncated) | 1);
}

template <int MANTISSA, int EXPONENT_BIAS> __device__ unsigned char fp8_bits(float x, float largest) {
  if (x != x) return 0x7f;
  unsigned sign = __float_as_uint(x) >> 24 & 0x80;
  x = fminf(fabsf(x), largest);
  int exponent = max(int(__float_as_uint(x) >> 23) - 127, 1 - EXPONENT_BIAS);
  // A significand that rounds up to 2 carries into the exponent field, as it should.
  int significand = __float2int_rn(ldexpf(x, MANTISSA - exponent));
  return sign | (((exponent + EXPONENT_BIAS - 1) << MANTISSA) + significand);
}

__device__ int64 saturated(int64 x, int64 low, int64 high) { return min(max(x, low), high); }
__device__ int64 saturated(double x, int64 low, int64 high) {
  return x != x ? 0 : int64(fmin(fmax(rint(x), double(low)), double(high)));
}
__device__ int64 saturated(float x, int64 low, int64 high) { return saturated(double(x), low, high); }

template <class T, class X> __device__ void store(T* out, X x) { *out = T(x); }
template <class X> __device__ void store(int8* out, X x) { *out = saturated(x, -128, 127); }
template <class X> __device__ void store(uint8* out, X x) { *out = saturated(x, 0, 255); }
template <class X> __device__ void store(int32* out, X x) { *out = saturated(x, -2147483648LL, 2147483647LL); }
template <class X> __device__ void store(float16* out, X x) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out->bits) : "f"(narrowed(x)));
}
template <class X> __device__ void store(bfloat16* out, X x) {
  unsigned bits = __float_as_uint(narrowed(x));
  out->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <class X> __device__ void store(float8_e4m3fn* out, X x) { out->bits = fp8_bits<3, 7>(narrowed(x), 448.f); }
template <class X> __device__ void store(float8_e5m2* out, X x) { out->bits = fp8_bits<2, 15>(narrowed(x), 57344.f); }

template <class T, class X> __device__ bool fits(T*, X) { return true; }
template <class X> __device__ bool fits(int32*, X x) { return x >= -2147483648.5 && x < 2147483647.5; }

template <class T> __device__ T scalar(const double* parts, T*) { return T(parts[0]); }
template <class T> __device__ Complex<T> scalar(const double* parts, Complex<T>*) {
  return Complex<T>(parts[0], parts[1]);
}

struct Array {
  char* address;
  int64 batch_stride, row_stride, column_stride;
  template <class T> __device__ T* at(int64 batch, int64 row, int64 column) const {
    return reinterpret_cast<T*>(address) + batch * batch_stride + row * row_stride + column * column_stride;
  }
};

struct Parameters {
  Array source, out, terms[TERMS];
  int64 batches, rows, columns, source_rows, source_columns;
  double alpha[2], beta[2];
  char* overflow;  // Set if a result does not fit int32, unless it is null.
};

#define TERM(place, T) value(*p.terms[place].at<T>(batch, row, column))
#define NUMBER(place) __longlong_as_double(reinterpret_cast<int64>(p.terms[place].address))

__device__ MATH before_activation(const Parameters& p, int64 batch, int64 row, int64 column) {
  MATH x = MATH(0);
  if (row < p.source_rows && column < p.source_columns) x = MATH(value(*p.source.at<SOURCE>(batch, row, column)));
#ifdef IMAGINARY_PART
  x.im = IMAGINARY_PART;
#endif
  MATH alpha = scalar(p.alpha, &x), beta = scalar(p.beta, &x);
  return BEFORE_ACTIVATION;
}

extern "C" __global__ void elementwise(Parameters p) {
  for (int64 batch = blockIdx.z; batch < p.batches; batch += gridDim.z)
    for (int64 row = blockIdx.y * blockDim.y + threadIdx.y; row < p.rows; row += gridDim.y * blockDim.y)
      for (int64 column = blockIdx.x * blockDim.x + threadIdx.x; column < p.columns;
           column += gridDim.x * blockDim.x) {
        if (!(IS_WANTED)) continue;
        MATH x[HALVES];
        for (int half = 0; half < HALVES; half++) x[half] = before_activation(p, batch, row, COLUMN);
        OUT* out = p.out.at<OUT>(batch, row, column);
        MATH result;
        ACTIVATE;
        if (p.overflow && !fits(out, result)) *p.overflow = 1;
        store(out, result);
      }
}
