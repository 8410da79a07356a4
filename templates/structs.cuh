#define FN __device__ __forceinline__

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

{% for struct in structs %}
// {{ struct.doc }}
struct alignas(8) {{ struct.name }} {
{% for field in struct.fields %}
    {{ "double" if field.scalar == "f64" else field.scalar }} {{ field.name }}{{ "[" ~ field.length ~ "]" if field.length else "" }};  // {{ field.doc }}
{% endfor %}
};

{% endfor %}
// Naming the address space keeps the compiler from using generic loads and stores.
template <class T> FN T& at(u64 address, u64 index) {
    return static_cast<T*>(__cvta_global_to_generic(address))[index];
}
