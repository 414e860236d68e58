package protocol

// A frame's first byte. The numbers are part of the protocol: add at the end.
const (
	tagSubscribe = iota + 1
	tagResource
	tagSnapshot
	tagWant
	tagChunk
	tagCommit
	tagLive
	tagPut
	tagPatch
	tagRemove
	tagProgress
	tagPoll
	tagReview
	tagVerdict
	tagRequest
	tagResponse
	tagBody
	tagCredit
	tagDiscover
	tagDocuments
	tagRefusal
	tagCancel
	tagHold
	tagCertify
	tagCertificate
	tagRenewal
	tagMessage
	tagReceipt
	tagClusterState
	tagSigner
	tagOffer
	tagAccept
	tagConfirm
	tagConfirmed
	tagUnsynced
	tagTrust
	tagRoots
	tagChannel
	tagResume
)

// A Turn has no CBOR. Its first byte is tagTurn with these bits, and its Data follows.
const tagTurn, turnPacking, turnLast = 0x40, 0x03, 0x04

func (*Subscribe) tag() byte    { return tagSubscribe }
func (*Resource) tag() byte     { return tagResource }
func (*Snapshot) tag() byte     { return tagSnapshot }
func (*Want) tag() byte         { return tagWant }
func (*Chunk) tag() byte        { return tagChunk }
func (*Commit) tag() byte       { return tagCommit }
func (*Live) tag() byte         { return tagLive }
func (*Put) tag() byte          { return tagPut }
func (*Patch) tag() byte        { return tagPatch }
func (*Remove) tag() byte       { return tagRemove }
func (*Progress) tag() byte     { return tagProgress }
func (*Poll) tag() byte         { return tagPoll }
func (*Review) tag() byte       { return tagReview }
func (*Verdict) tag() byte      { return tagVerdict }
func (*Request) tag() byte      { return tagRequest }
func (*Response) tag() byte     { return tagResponse }
func (*Body) tag() byte         { return tagBody }
func (*Credit) tag() byte       { return tagCredit }
func (*Discover) tag() byte     { return tagDiscover }
func (*Documents) tag() byte    { return tagDocuments }
func (*Refusal) tag() byte      { return tagRefusal }
func (*Cancel) tag() byte       { return tagCancel }
func (*Hold) tag() byte         { return tagHold }
func (*Certify) tag() byte      { return tagCertify }
func (*Certificate) tag() byte  { return tagCertificate }
func (*Renewal) tag() byte      { return tagRenewal }
func (*Message) tag() byte      { return tagMessage }
func (*Receipt) tag() byte      { return tagReceipt }
func (*ClusterState) tag() byte { return tagClusterState }
func (*Signer) tag() byte       { return tagSigner }
func (*Offer) tag() byte        { return tagOffer }
func (*Accept) tag() byte       { return tagAccept }
func (*Confirm) tag() byte      { return tagConfirm }
func (*Confirmed) tag() byte    { return tagConfirmed }
func (*Unsynced) tag() byte     { return tagUnsynced }
func (*Trust) tag() byte        { return tagTrust }
func (*Roots) tag() byte        { return tagRoots }
func (*Channel) tag() byte      { return tagChannel }
func (*Resume) tag() byte       { return tagResume }

func (t *Turn) tag() byte {
	tag := tagTurn | byte(t.Packing)&turnPacking
	if t.Last {
		tag |= turnLast
	}
	return tag
}

func newFrame(tag byte) Frame {
	switch tag {
	case tagSubscribe:
		return new(Subscribe)
	case tagResource:
		return new(Resource)
	case tagSnapshot:
		return new(Snapshot)
	case tagWant:
		return new(Want)
	case tagChunk:
		return new(Chunk)
	case tagCommit:
		return new(Commit)
	case tagLive:
		return new(Live)
	case tagPut:
		return new(Put)
	case tagPatch:
		return new(Patch)
	case tagRemove:
		return new(Remove)
	case tagProgress:
		return new(Progress)
	case tagPoll:
		return new(Poll)
	case tagReview:
		return new(Review)
	case tagVerdict:
		return new(Verdict)
	case tagRequest:
		return new(Request)
	case tagResponse:
		return new(Response)
	case tagBody:
		return new(Body)
	case tagCredit:
		return new(Credit)
	case tagDiscover:
		return new(Discover)
	case tagDocuments:
		return new(Documents)
	case tagRefusal:
		return new(Refusal)
	case tagCancel:
		return new(Cancel)
	case tagHold:
		return new(Hold)
	case tagCertify:
		return new(Certify)
	case tagCertificate:
		return new(Certificate)
	case tagRenewal:
		return new(Renewal)
	case tagMessage:
		return new(Message)
	case tagReceipt:
		return new(Receipt)
	case tagClusterState:
		return new(ClusterState)
	case tagSigner:
		return new(Signer)
	case tagOffer:
		return new(Offer)
	case tagAccept:
		return new(Accept)
	case tagConfirm:
		return new(Confirm)
	case tagConfirmed:
		return new(Confirmed)
	case tagUnsynced:
		return new(Unsynced)
	case tagTrust:
		return new(Trust)
	case tagRoots:
		return new(Roots)
	case tagChannel:
		return new(Channel)
	case tagResume:
		return new(Resume)
	}
	return nil
}
