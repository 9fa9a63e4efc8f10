namespace lk {

// Neighbouring elements, such as the pairs that a rotation mixes, move as one wider element.
template <class T, class Word> LK_INLINE T part_of(Word word, int number) {
  if constexpr (sizeof(Word) == 4 && sizeof(T) == 2) return bit_cast<T>(uint16(word >> 16 * number));
  else return bit_cast<Pack<T, sizeof(Word) / sizeof(T)>>(word).lane[number];
}

template <class Word, class T, class Part, class... Parts> LK_INLINE Word word_of(Part first, Parts... others) {
  return bit_cast<Word>(rounded<T>(Pack<Part, 1 + sizeof...(others)>{first, others...}));
}

}  // namespace lk
