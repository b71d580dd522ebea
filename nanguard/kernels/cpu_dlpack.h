/* The part of DLPack's binary interface, major version 1, that lends a tensor's description. */

#define DLPACK_CAPSULE "dlpack_exchange_api"
#define DLPACK_MAJOR_VERSION 1
#define DLPACK_CPU 1

typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* in elements */
    uint64_t byte_offset;
} DLTensor;

typedef int (*DescribeTensor)(void *object, DLTensor *description);

typedef struct {
    uint32_t major_version, minor_version;
    void *previous_version, *unused_functions[3];
    DescribeTensor describe; /* may be NULL */
} DLPackExchange;
